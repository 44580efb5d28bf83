// Every op.
#pragma once

#include "cairn/autograd/ops/attention.h"
#include "cairn/autograd/ops/channel_norm.h"
#include "cairn/autograd/ops/convolution.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/autograd/ops/losses.h"
#include "cairn/autograd/ops/matmul.h"
#include "cairn/autograd/ops/normalization.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/autograd/ops/sorting.h"
