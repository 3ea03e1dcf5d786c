from benchfarm_agent.cli import main

main()
