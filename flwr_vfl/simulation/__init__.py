"""Jobs in which one user owns every side, in this process or on Ray."""
