from dgpath.cli.app import main

main()
