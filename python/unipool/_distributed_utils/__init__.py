"""`unipool launch` under the names that programs import from MLX's launcher."""
