{% set floats, down = "float" ~ (width if width > 1 else ""), group_size // across %}
{% set batch = 8 if profile.group_size >= 256 else 4 %}
#define EACH_PIXEL UNROLL for (int i = 0; i < {{ batch }}; i++)
typedef struct { {{ floats }} mean, deviations; float count; } Moments;

// Chan's update, which never subtracts one large sum from another.
INLINE Moments merged(Moments a, Moments b) {
    const float count = a.count + b.count, share = b.count / fmax(count, 1.0f);
    const {{ floats }} step = b.mean - a.mean;
    return (Moments){a.mean + step * share, a.deviations + b.deviations + step * (step * (a.count * share)), count};
}

// A group takes {{ across * width }} channels of one part, whose pixels {{ down }} work-items share, {{ batch }} each at a time.
KERNEL {
    local {{ floats }} means[{{ group_size }}], deviations[{{ group_size }}];
    local float counts[{{ group_size }}];
    const int item = get_local_id(0), group = get_group_id(0);
    const int x = item {{ "%" if is_channel_last else "/" }} {{ across if is_channel_last else down }};
    const int y = item {{ "/" if is_channel_last else "%" }} {{ across if is_channel_last else down }};
    const int wanted = group % {{ size(columns) }} * {{ across }} + x, vector = min(wanted, {{ size(vectors) }} - 1);
    const int part = group / {{ size(columns) }} % {{ size(parts) }}, image = group / {{ size(columns) }} / {{ size(parts) }};
    const int end = min((part + 1) * {{ size(share) }}, {{ size(pixels) }});

    Moments own = {0, 0, 0};
    for (int first = part * {{ size(share) }} + y; first < end; first += {{ batch * down }}) {
        const int count = min((end - first + {{ down - 1 }}) / {{ down }}, {{ batch }});
        {{ floats }} values[{{ batch }}], sum = 0, squares = 0;
        EACH_PIXEL values[i] = element(ARGS, image, vector, min(first + i * {{ down }}, end - 1));
        EACH_PIXEL sum += i < count ? values[i] : 0;
        const {{ floats }} mean = sum * (1.0f / count);
        EACH_PIXEL squares += i < count ? (values[i] - mean) * (values[i] - mean) : 0;
        own = merged(own, (Moments){mean, squares, count});
    }
    UNROLL for (int distance = {{ down // 2 }}; distance > 0; distance /= 2) {
        if (y >= distance && y < 2 * distance) means[item] = own.mean, deviations[item] = own.deviations, counts[item] = own.count;
        barrier(CLK_LOCAL_MEM_FENCE);
        const int other = item + distance * {{ across if is_channel_last else 1 }};
        if (y < distance) own = merged(own, (Moments){means[other], deviations[other], counts[other]});
    }
    if (y == 0 && wanted == vector) store(ARGS, image, vector, part, own.mean, own.deviations);
}
