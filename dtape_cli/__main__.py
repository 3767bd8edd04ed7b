from dtape_cli.cli.app import main

main()
