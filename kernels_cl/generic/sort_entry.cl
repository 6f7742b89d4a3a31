// An entry is a key and its place, so no two are equal and every sort is stable.
{% if is_wide %}
typedef ulong2 Entry;
INLINE Entry entry_at(PARAMS, int row, int place) { return (Entry)(key(ARGS, row, place), place); }
INLINE int place_of(Entry entry) { return entry.y; }
INLINE bool precedes(Entry a, Entry b) { return (a.x < b.x) | ((a.x == b.x) & (a.y < b.y)); }
{% else %}
typedef ulong Entry;
INLINE Entry entry_at(PARAMS, int row, int place) { return (ulong)key(ARGS, row, place) << 32 | place; }
INLINE int place_of(Entry entry) { return (uint)entry; }
INLINE bool precedes(Entry a, Entry b) { return a < b; }
{% endif %}
