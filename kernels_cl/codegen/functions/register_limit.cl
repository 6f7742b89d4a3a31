// A kernel that says this would rather have more groups at once than more than {{ width }} registers.
#define LIMIT_REGISTERS
