// The CPU runtime turns the narrowing of a vector of one element into a call of a function that it does not have.
typedef int int1 __attribute__((ext_vector_type(1)));
typedef short short1 __attribute__((ext_vector_type(1)));

__attribute__((overloadable)) short1 convert_short1(int1 value) { return (short1)((short)value.x); }
