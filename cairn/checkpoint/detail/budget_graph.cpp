#include "cairn/checkpoint/detail/budget_graph.h"

#include "cairn/autograd/detail/graph.h"
#include "cairn/checkpoint/detail/budget_planner.h"

namespace cairn::budget {

Value::~Value() { planner->uncount(*this); }

std::shared_ptr<Storage> Value::fetch() { return planner->fetch(*this); }

bool Value::try_retain() {
  if (resident) return true;
  std::shared_ptr<Storage> storage = weak_storage.lock();
  if (storage && storage->id() == id)
    resident = std::move(storage);  // With another id, it has been overwritten.
  weak_storage.reset();
  return resident != nullptr;
}

bool Value::is_pinned() {
  // A write in flight shares the storage too.
  const int own_references = copy && !copy->written() ? 2 : 1;
  return try_retain() && resident.use_count() > own_references;
}

}  // namespace cairn::budget
