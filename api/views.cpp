// The exported copies of the view helpers, which C and C++ programs get inline.
#define LATHE_VIEW LATHE_API
#include "lathe/core.h"
