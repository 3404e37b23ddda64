from .judge.program import main

main()
