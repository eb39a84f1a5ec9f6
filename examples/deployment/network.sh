#!/bin/sh
# Four network namespaces: north, south and east each have a link to hub, at 10.77.0.1, and none to each other.
# Needs root and iproute2. To remove them: for site in hub north south east; do ip netns delete $site; done
set -eu

ip netns add hub
ip -n hub link set lo up
ip -n hub address add 10.77.0.1/32 dev lo
number=0
for site in north south east; do
    number=$((number + 1))
    ip netns add $site
    ip -n hub link add $site type veth peer name hub netns $site
    ip -n hub address add 10.77.$number.1/24 dev $site
    ip -n hub link set $site up
    ip -n $site address add 10.77.$number.2/24 dev hub
    ip -n $site link set hub up
    ip -n $site route add 10.77.0.1 via 10.77.$number.1
done
