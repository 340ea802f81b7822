from tiletune.cli.main import main

main()
