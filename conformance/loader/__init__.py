"""From what a user names to adapters. A user's file is imported in other processes only, and afresh in each."""
