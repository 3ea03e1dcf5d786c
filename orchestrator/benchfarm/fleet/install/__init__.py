"""Installing agents over SSH, and making bundles. What runs on the board is `benchfarm_agent.setup`."""
