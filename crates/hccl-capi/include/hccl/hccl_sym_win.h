/* Another way to the functions for windows, which hccl_comm.h declares. */
#ifndef HCCL_RS_HCCL_SYM_WIN_H
#define HCCL_RS_HCCL_SYM_WIN_H

#include "hccl_comm.h"

#endif
