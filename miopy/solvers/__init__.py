"""One algorithm per file. Solvers are pure: they describe work, and never run or store anything."""
