// Dividing a 64-bit id is a long routine on a small GPU.
#define get_global_id(n) ((uint)get_global_id(n))
#define get_local_id(n) ((uint)get_local_id(n))
#ifdef IN_PARTS
#define get_group_id(n) ((uint)get_group_id(n) + (uint)get_global_offset(n) / {{ group_size }})
#else
#define get_group_id(n) ((uint)get_group_id(n))
#endif
