"""Records a program's launches for `tune --run`. Start at `program`."""
