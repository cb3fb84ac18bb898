"""MIOpenDriver command lines: their flags, the problems that they stand for, and the line of each problem."""
