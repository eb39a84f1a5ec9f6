from secure_fcil.cli.main import main

main()
