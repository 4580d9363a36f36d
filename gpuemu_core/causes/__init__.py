"""Reading a trace: who stored an element, from what, and what is suspect in that."""
