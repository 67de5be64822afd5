from dostavka.cli import main

main()
