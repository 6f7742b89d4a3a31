{% include "backends/nvidia/load_once.cl" %}
// A work-item's share of a unit of float16 weights: eight k of the columns g and g + 8.
typedef struct { uint4 columns[2]; } Unit;
#define OWN_COLUMN(g, h) ((g) + 8 * (h))

INLINE Unit load_unit(PARAMS, int matrix, int tile, int unit) {
    Unit share;
    UNROLL for (int h = 0; h < 2; h++) {
        const int column = min(16 * tile + OWN_COLUMN((int)get_local_id(0) % 32 / 4, h), {{ projection.N - 1 }});
        share.columns[h] = 0;
        if (unit < {{ projection.units }})
            share.columns[h] = load_once4({{ buffer(tables[0].words.buffer) }} + locate_words(ARGS, column, unit, get_local_id(0) % 4));
    }
    return share;
}

// Gives `fragments[2 * chunk + h]`.
INLINE void unpack(Unit share, int matrix, Fragment *fragments) {
    UNROLL for (int h = 0; h < 2; h++) {
        fragments[h] = (Fragment){ {share.columns[h].x, share.columns[h].y} };
        fragments[2 + h] = (Fragment){ {share.columns[h].z, share.columns[h].w} };
    }
}
