from tiltyard.cli.commands import main

main()
