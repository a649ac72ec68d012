"""Who talks to whom, and when: one round on given updates, or a whole simulated run."""
