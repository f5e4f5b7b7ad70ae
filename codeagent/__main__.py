from codeagent.cli import main

main()
