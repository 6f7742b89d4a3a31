// Each work-item eliminates one matrix in place, with the largest pivot of each column.
KERNEL {
    const int number = get_global_id(0), side = {{ size(side) }};
    if (number >= {{ size(results.size) }}) return;
    global {{ type }} *matrix = {{ buffer(matrices, true) }} + number * side * side;
    {{ type }} result = {{ "FIRST_STEP ? %s[number] : " % buffer(results, true) if resumes }}1;
    for (int step = {{ "FIRST_STEP" if resumes else 0 }}; step < {{ "END_STEP" if resumes else "side" }}; step++) {
        int best = step;
        for (int row = step + 1; row < side; row++)
            if (fabs(matrix[row * side + step]) > fabs(matrix[best * side + step])) best = row;
        for (int column = step; column < side; column++) {
            const {{ type }} moved = matrix[best * side + column];
            matrix[best * side + column] = matrix[step * side + column];
            matrix[step * side + column] = moved;
        }
        const {{ type }} pivot = matrix[step * side + step];
        result *= best == step ? pivot : -pivot;
        for (int row = step + 1; row < side && pivot != 0; row++) {
            const {{ type }} factor = matrix[row * side + step] / pivot;
            for (int column = step + 1; column < side; column++)
                matrix[row * side + column] -= factor * matrix[step * side + column];
        }
    }
    {{ buffer(results, true) }}[number] = result;
}
