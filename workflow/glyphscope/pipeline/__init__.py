"""Running sections: what the rules call, what their jobs run, and the same in memory."""
