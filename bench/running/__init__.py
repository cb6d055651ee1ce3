"""Plans the matrix of cells, and carries it out."""
