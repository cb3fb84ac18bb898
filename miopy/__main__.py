from miopy.cli import main

main()
