"""What the commands do, as functions. `benchfarm.submit` is the public one."""
