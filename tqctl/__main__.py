from tqctl.app import main

main()
