from cite.cli.main import main

main()
