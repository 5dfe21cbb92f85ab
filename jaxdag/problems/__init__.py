"""Problems: a loss f and an acyclicity penalty h."""
