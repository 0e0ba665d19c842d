// `multiply`, from this instruction set's micro-kernel.
#pragma once

#ifdef ONEPASS_TILES
#include "cpu/kernel/amx_products.hpp"
#else
#include "cpu/kernel/vector_products.hpp"
#endif
