from tunemill.cli import main

main()
