"""Arrays and machine learning on one pool of memory. `unipool.core` holds the array library."""
