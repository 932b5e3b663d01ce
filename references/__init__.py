"""Plain torch references. Their dtypes and casts say where a correct result may round."""
