"""unimq and its peers behind one interface. Each works on a queue that unimq has declared."""
