from rorqual.cli import main

main()
