from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_WAIT: _ClassVar[Kind]
    KIND_CONTRIBUTE: _ClassVar[Kind]
    KIND_AGGREGATE: _ClassVar[Kind]
    KIND_DONE: _ClassVar[Kind]
KIND_WAIT: Kind
KIND_CONTRIBUTE: Kind
KIND_AGGREGATE: Kind
KIND_DONE: Kind

class JoinRequest(_message.Message):
    __slots__ = ("run", "terms", "key_id", "protocol", "tasks", "place", "dry_run", "quorum")
    class TermsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    run: str
    terms: _containers.ScalarMap[str, str]
    key_id: bytes
    protocol: int
    tasks: int
    place: int
    dry_run: bool
    quorum: int
    def __init__(self, run: _Optional[str] = ..., terms: _Optional[_Mapping[str, str]] = ..., key_id: _Optional[bytes] = ..., protocol: _Optional[int] = ..., tasks: _Optional[int] = ..., place: _Optional[int] = ..., dry_run: _Optional[bool] = ..., quorum: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("have",)
    HAVE_FIELD_NUMBER: _ClassVar[int]
    have: int
    def __init__(self, have: _Optional[int] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("kind", "exchange", "state_blocks", "carry_blocks", "state_key", "total_key", "contributors", "tasks", "counted")
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CARRY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STATE_KEY_FIELD_NUMBER: _ClassVar[int]
    TOTAL_KEY_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    kind: Kind
    exchange: int
    state_blocks: int
    carry_blocks: int
    state_key: bytes
    total_key: bytes
    contributors: int
    tasks: int
    counted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., exchange: _Optional[int] = ..., state_blocks: _Optional[int] = ..., carry_blocks: _Optional[int] = ..., state_key: _Optional[bytes] = ..., total_key: _Optional[bytes] = ..., contributors: _Optional[int] = ..., tasks: _Optional[int] = ..., counted: _Optional[_Iterable[int]] = ...) -> None: ...

class WorkFrame(_message.Message):
    __slots__ = ("header", "blocks")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    header: Work
    blocks: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, header: _Optional[_Union[Work, _Mapping]] = ..., blocks: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("kind", "exchange", "key_id", "state_blocks", "carry_blocks")
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CARRY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    kind: Kind
    exchange: int
    key_id: bytes
    state_blocks: int
    carry_blocks: int
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., exchange: _Optional[int] = ..., key_id: _Optional[bytes] = ..., state_blocks: _Optional[int] = ..., carry_blocks: _Optional[int] = ...) -> None: ...

class UploadFrame(_message.Message):
    __slots__ = ("header", "blocks")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    header: Upload
    blocks: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, header: _Optional[_Union[Upload, _Mapping]] = ..., blocks: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("name", "state", "silent_seconds", "awaited_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    silent_seconds: float
    awaited_seconds: float
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., silent_seconds: _Optional[float] = ..., awaited_seconds: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("protocol", "version", "exchange", "exchanges", "label", "phase", "quorum", "clients")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    exchange: int
    exchanges: int
    label: str
    phase: str
    quorum: int
    clients: _containers.RepeatedCompositeFieldContainer[Standing]
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., exchange: _Optional[int] = ..., exchanges: _Optional[int] = ..., label: _Optional[str] = ..., phase: _Optional[str] = ..., quorum: _Optional[int] = ..., clients: _Optional[_Iterable[_Union[Standing, _Mapping]]] = ...) -> None: ...
