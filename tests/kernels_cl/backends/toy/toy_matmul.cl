KERNEL {
    const int number = get_group_id(0), M = {{ size(matmul.M) }}, N = {{ size(matmul.N) }};
    const int batch = number / N / M, row = number / N % M, column = number % N;
    {{ sum_type }} acc = 0;
    for (int k = 0; k < {{ size(matmul.K) }}; k++) acc += ({{ sum_type }})(left(ARGS, batch, row, k) * right(ARGS, batch, column, k));
    store(ARGS, batch, row, column, acc);
}
