from gingham.cli.main import main

main()
