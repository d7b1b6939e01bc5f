"""What `mvot doctor` runs: checks of this machine's arithmetic, and a trial of its speed."""
