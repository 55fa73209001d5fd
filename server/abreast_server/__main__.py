from abreast_server.cli import main

main()
