"""The process that measures one trial. It needs only numpy and the runtime."""
