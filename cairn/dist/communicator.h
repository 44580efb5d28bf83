#pragma once

#include "cairn/checkpoint/partition.h"
#include "cairn/dist/process_group.h"

namespace cairn::dist {

/// A group, as the layers below `dist` see it.
std::shared_ptr<const PartitionGroup> peers_of(const ProcessGroup& group);

}  // namespace cairn::dist
