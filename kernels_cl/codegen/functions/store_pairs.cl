INLINE void store_pairs(PARAMS, int batch, int row, int vector, {{ type }}{{ width // 2 }} even, {{ type }}{{ width // 2 }} odd);
INLINE void store(PARAMS, int batch, int row, int vector, {{ type }}{{ width }} sums) { store_pairs(ARGS, batch, row, vector, sums.even, sums.odd); }
