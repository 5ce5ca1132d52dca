"""Loading of the adapters that a user names. A user's file is imported only in child processes, afresh in each."""
