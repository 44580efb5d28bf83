#include <csignal>
#include <random>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/dist/detail/launch.h"
#include "cairn/tensor/detail/backend.h"
#include "tests/dist/harness.h"
#include "tests/sim/sim.h"

namespace cairn::test {
namespace {

using namespace std::chrono_literals;
using dist::Collective;
using dist::Combine;
using dist::Pending;
using dist::ProcessGroup;
using Values = std::vector<double>;

/// Small integers, which every dtype represents and adds exactly.
Values make_values(int rank, int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<double>((i * 7 + i / 1000 + rank * 13) % 31);
  return values;
}

Array make_array(const Values& values, DType dtype = DType::f32) {
  return Array::from_host(values.data(), {std::ssize(values)}, DType::f64).copy(dtype).to(dist_device());
}

Array blank(int64_t count, DType dtype = DType::f32) { return Array::empty({count}, dtype, dist_device()); }

Values read(const Array& array) {
  Values values(array.numel());
  array.to(Device{}).to(DType::f64).to_host(values.data());
  return values;
}

Values part(const Values& values, int index, int count) {
  const int64_t length = std::ssize(values) / count;
  return {values.begin() + index * length, values.begin() + (index + 1) * length};
}

Values combined(int ranks, int64_t count, Combine combine) {
  Values result = make_values(0, count);
  for (int rank = 1; rank < ranks; ++rank) {
    const Values term = make_values(rank, count);
    for (int64_t i = 0; i < count; ++i) {
      const double a = result[i], b = term[i];
      result[i] = combine == Combine::sum ? a + b : combine == Combine::max ? std::max(a, b) : std::min(a, b);
    }
  }
  return result;
}

/// Starts a collective on parts of `length` elements, and gives the array to look at and its expected values.
struct Started {
  Pending pending;
  Array result;
  Values expected;
};
Started start(const ProcessGroup& group, Collective kind, int64_t length, DType dtype, int variant) {
  const int local_rank = group.rank(), ranks = group.size();
  const int64_t unsharded = length * ranks;
  const bool in_place = variant % 2 == 0;
  Values expected;
  const auto append = [&](const Values& more) { expected.insert(expected.end(), more.begin(), more.end()); };
  if (kind == Collective::all_reduce) {
    const auto combine = static_cast<Combine>(variant % 3);
    const Array from = make_array(make_values(local_rank, length), dtype),
                to = in_place ? from : blank(length, dtype);
    return {group.all_reduce(from, to, "x", combine), to, combined(ranks, length, combine)};
  }
  if (kind == Collective::all_gather) {
    for (int rank = 0; rank < ranks; ++rank) append(make_values(rank, length));
    const Array local = make_array(make_values(local_rank, length), dtype), to = blank(unsharded, dtype);
    const Array from = in_place ? to.sliced(0, local_rank * length, length) : local;
    if (in_place && length > 0) backend(to.device()).copy(local, from);
    return {group.all_gather(from, to, "x"), to, expected};
  }
  const Array from = make_array(make_values(local_rank, unsharded), dtype);
  if (kind == Collective::reduce_scatter) {
    const Array to = blank(length, is_half(dtype) && in_place ? DType::f32 : dtype);
    return {group.reduce_scatter(from, to, "x"), to,
            part(combined(ranks, unsharded, Combine::sum), local_rank, ranks)};
  }
  if (kind == Collective::broadcast)
    return {group.broadcast(from, variant % ranks, "x"), from, make_values(variant % ranks, unsharded)};
  for (int rank = 0; rank < ranks; ++rank) append(part(make_values(rank, unsharded), local_rank, ranks));
  const Array to = blank(unsharded, dtype);
  return {group.all_to_all(from, to, "x"), to, expected};
}

TEST(ProcessGroup, RandomCollectivesInFlightTogetherGiveTheRightValues) {
  const ProcessGroup all = fresh_group();
  const std::array groups{all, all.split(all.rank() % 2), ProcessGroup()};
  const int64_t live = memory_stats(dist_device()).total.live;
  std::mt19937 random(1);
  for (int round = 0; round < 12; ++round) {
    std::vector<Started> started;
    for (int i = 0; i < 10; ++i) {
      const ProcessGroup& group = groups.at(random() % 4 % 3);
      const int64_t length = std::array{0, 1, 2, 5, 7, 1001}.at(random() % 6);
      const auto dtype = static_cast<DType>(1 + random() % 7);
      started.push_back(
          start(group, static_cast<Collective>(i % 5), length, dtype, static_cast<int>(random() % 12)));
    }
    std::shuffle(started.begin(), started.end(), std::mt19937(all.rank() + round));
    for (Started& one : started) {
      one.pending.wait();
      ASSERT_EQ(read(one.result), one.expected);
    }
  }
  EXPECT_EQ(memory_stats(dist_device()).total.live, live);
}

TEST(ProcessGroup, LongArraysAreSentInSeveralMessages) {
  const ProcessGroup group = fresh_group();
  for (const Collective kind : {Collective::all_gather, Collective::reduce_scatter}) {
    Started one = start(group, kind, (512 << 10) / group.size() + 3, DType::bf16, 0);
    one.pending.wait();
    EXPECT_TRUE(read(one.result) == one.expected);
  }
}

TEST(ProcessGroup, ManyUnevenArraysUseOneCollective) {
  const ProcessGroup group = fresh_group();
  const auto get_local_shard = [&](const Values& unsharded) {
    const ElementRange range = get_shard(std::ssize(unsharded), group.rank(), group.size());
    return Values(unsharded.begin() + range.begin, unsharded.begin() + range.begin + range.count);
  };
  Arrays unsharded_arrays, shards, gathered;
  std::vector<Values> expected;
  for (const int64_t length : {1, 2, 0, 5, 7, 12, 1001}) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f64}) {
      Values& halved = expected.emplace_back(combined(group.size(), length, Combine::sum));
      for (double& value : halved) value /= 2;
      unsharded_arrays.push_back(make_array(make_values(group.rank(), length), dtype));
      shards.push_back(blank(std::ssize(get_local_shard(halved)), length == 7 ? compute_dtype(dtype) : dtype));
      gathered.push_back(blank(length, shards.back().dtype()));
    }
  }
  group.reduce_scatter(unsharded_arrays, shards, "unit", 0.5).wait();
  group.all_gather(shards, gathered, "unit").wait();
  group.all_reduce(unsharded_arrays, "unit", 0.5).wait();
  for (size_t i = 0; i < unsharded_arrays.size(); ++i) {
    EXPECT_EQ(read(shards[i]), get_local_shard(expected[i]));
    EXPECT_EQ(read(gathered[i]), expected[i]);
    EXPECT_EQ(read(unsharded_arrays[i]), expected[i]);
  }
  EXPECT_EQ(group.traffic()[Collective::all_gather].calls, 1);
}

TEST(ProcessGroup, HalfPrecisionIsSummedInF32) {
  const ProcessGroup group = fresh_group();
  const int ranks = group.size();
  // In bf16, 256 + 1 is 256.
  const Array from = make_array(Values(ranks, group.rank() == 0 ? 256 : 1), DType::bf16);
  const Array wide = blank(1), narrow = blank(ranks, DType::bf16);
  group.reduce_scatter(from, wide, "wide").wait();
  group.all_reduce(from, narrow, "narrow").wait();
  EXPECT_EQ(read(wide), Values{255.0 + ranks});
  EXPECT_EQ(read(narrow), read(make_array(Values(ranks, 255 + ranks), DType::bf16)));
}

TEST(ProcessGroup, SplitsNestAndKeepTheOrder) {
  const ProcessGroup all = fresh_group();
  const ProcessGroup odd_or_even = all.split(all.rank() % 2);
  std::vector<int> expected;
  for (int rank = all.rank() % 2; rank < all.size(); rank += 2) expected.push_back(rank);
  EXPECT_EQ(odd_or_even.members(), expected);
  EXPECT_EQ(odd_or_even.rank(), all.rank() / 2);
  if (all.rank() % 2 == 0) {  // These ranks have now made more groups than the others.
    EXPECT_EQ(odd_or_even.split(5).exchange_values(all.rank(), "who"), expected);
  }
  EXPECT_EQ(all.split(0).exchange_values(all.rank(), "who"), all.members());
}

TEST(ProcessGroup, ExchangesBytesOfAnyLength) {
  const ProcessGroup group = fresh_group();
  const auto text = [](int rank) {
    return std::string(static_cast<size_t>(rank) * 100'000, static_cast<char>(rank - 1));
  };
  const std::vector<std::string> all = group.exchange(text(group.rank()), "texts");
  for (int rank = 0; rank < group.size(); ++rank) EXPECT_TRUE(all.at(rank) == text(rank));
}

TEST(ProcessGroup, CountsCallsAndBytes) {
  const ProcessGroup group = fresh_group();
  const int64_t ranks = group.size(), part_bytes = 48, to_others = part_bytes * (ranks - 1);
  for (int kind = 0; kind < 5; ++kind) start(group, static_cast<Collective>(kind), 12, DType::f32, 0);
  group.barrier("end").wait();
  const dist::Traffic traffic = group.traffic();
  for (int kind = 0; kind < 6; ++kind) EXPECT_EQ(traffic.kinds.at(kind).calls, 1);
  EXPECT_EQ(traffic[Collective::all_reduce].bytes, 2 * to_others / ranks);
  for (const Collective kind : {Collective::all_gather, Collective::reduce_scatter, Collective::all_to_all})
    EXPECT_EQ(traffic[kind].bytes, to_others);
  EXPECT_EQ(traffic[Collective::broadcast].bytes, group.rank() == 0 ? to_others * ranks : 0);
}

TEST(ProcessGroup, RejectsMismatchedArrays) {
  const ProcessGroup group = fresh_group();
  const Array x = blank(24);
  EXPECT_TRUE(throws([&] { group.all_gather(x, blank(23), "x").wait(); }, "24 elements do not go into 23"));
  EXPECT_TRUE(
      throws([&] { group.all_reduce(x, blank(24, DType::f64), "x").wait(); }, "have dtypes f32 and f64"));
  EXPECT_TRUE(throws([&] { group.broadcast(x.sliced(0, 0, 12, 2), 0, "x").wait(); }, "contiguous"));
  EXPECT_TRUE(throws([&] { group.broadcast(x, 9, "x").wait(); }, "no rank 9"));
  EXPECT_TRUE(throws([&] { group.all_reduce(x.sliced(0, 0, 8), x.sliced(0, 4, 8), "x").wait(); }, "overlap"));
  group.barrier("still usable").wait();
}

TEST(ProcessGroup, AnAcceleratorsHostNeverWaits) {
  if (dist_device() != sim::kDevice) GTEST_SKIP();
  const ProcessGroup group = fresh_group();
  const Array x = make_array({1, 2});
  const int64_t waits = sim::host_waits();
  {
    const sim::Stall compute(StreamRole::compute), collective(StreamRole::collective);
    group.all_reduce(x.copy(DType::f32), x, "x").wait();
  }
  EXPECT_EQ(sim::host_waits(), waits);
  EXPECT_EQ(read(x), (Values{1.0 * group.size(), 2.0 * group.size()}));
}

TEST(ProcessGroup, TheCpuMakesProgressWithoutAWait) {
  const ProcessGroup group = fresh_group(), control_group = fresh_group();
  const Array x = Array::empty({100'000}, DType::f32);
  fill(x, 1);
  Pending pending = group.all_reduce(x, x, "x");
  if (group.rank() == 0) pending.wait();
  control_group.barrier("rank 0 has its sum").wait();
}

TEST(ProcessGroupCase, AnyDifferenceIsNamedAndMovesNoData) {
  if (dist::world().size() == 1) GTEST_SKIP();
  using Call = std::function<Pending(const ProcessGroup&, const Array&)>;
  const std::vector<std::pair<Call, std::string>> mismatches{
      {[](auto& group, auto& x) { return group.all_reduce(x, x, "blocks.1"); },
       "all_reduce 'blocks.1' of 4 f32"},
      {[](auto& group, auto& x) { return group.all_reduce(x, x, "blocks.0", Combine::max); }, "by max"},
      {[](auto& group, auto& x) { return group.broadcast(x, 0, "blocks.0"); }, "broadcast 'blocks.0'"},
      {[](auto& group, auto&) { return group.all_reduce(blank(5), blank(5), "blocks.0"); }, "of 5 f32"},
      {[](auto& group, auto&) {
         return group.all_reduce(blank(4, DType::i32), blank(4, DType::i32), "blocks.0");
       },
       "of 4 i32"},
      {[](auto& group, auto&) { return group.barrier("out of data"); }, "rank 0: barrier 'out of data'"}};
  for (const auto& mismatch : mismatches) {
    const ProcessGroup group = fresh_group();
    const Array x = make_array(make_values(group.rank(), 4));
    const auto call = [&] {
      (group.rank() == 0 ? mismatch.first(group, x) : group.all_reduce(x, x, "blocks.0")).wait();
    };
    EXPECT_TRUE(throws(call, mismatch.second));
    EXPECT_TRUE(throws([&] { group.barrier("later").wait(); }, ": all_reduce 'blocks.0' of 4 f32"));
    EXPECT_EQ(read(x), make_values(group.rank(), 4));
  }
}

TEST(ProcessGroupCase, ARankThatLeavesIsNamed) {
  const ProcessGroup group = fresh_group();
  if (group.rank() == 0) return;
  const Array x = blank(4);
  EXPECT_TRUE(throws([&] { group.broadcast(x, 0, "x").wait(); }, "rank 0: has left the group"));
}

TEST(ProcessGroupCase, TimeoutNamesTheLateRankAndIsReportedToIt) {
  const ProcessGroup group = fresh_group(), control_group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  const Array x = blank(4);
  if (group.rank() == 0) control_group.barrier("the others have given up").wait();
  if (group.rank() != 0) group.set_timeout(50ms);
  EXPECT_TRUE(throws([&] { group.all_reduce(x, x, "x").wait(); }, "has not arrived"));
  if (group.rank() != 0) control_group.barrier("the others have given up").wait();
}

TEST(Launch, RanksPartitionTheCoresOfTheirHost) {
  const auto cores = [](int first, int count) {
    cpu_set_t set{};
    for (int core = first; core < first + count; ++core) CPU_SET(core, &set);
    return set;
  };
  const cpu_set_t all = cores(0, 16), left = cores(0, 8), right = cores(8, 8), one = cores(0, 1),
                  two = cores(1, 1);
  const auto expect = [](const std::vector<dist::RankAffinity>& affinities, int local_rank, int threads,
                         const cpu_set_t& expected_cores) {
    const dist::HostPartition partition =
        dist::get_host_partition(affinities, static_cast<int>(affinities.size()) - 1);
    EXPECT_EQ(partition.rank_info.rank, local_rank);
    EXPECT_EQ(partition.threads, threads);
    EXPECT_TRUE(CPU_EQUAL(&partition.cores, &expected_cores));
  };
  expect({{{'a'}, all, all}, {{'b'}, all, all}, {{'a'}, all, all}}, 1, 8, all);
  expect({{{'a'}, one, all}, {{'a'}, two, all}}, 1, 8, all);  // As mpirun binds two ranks.
  expect({{{'a'}, one, one}, {{'a'}, two, two}}, 1, 1, two);  // As it does if asked to.
  expect({{{'a'}, left, all}, {{'a'}, right, all}, {{'a'}, left, all}}, 2, 4, left);
  expect({{{'a'}, one, one}, {{'a'}, one, one}}, 1, 1, one);
  expect({{{'a'}, one, all, true}, {{'b'}, one, all}}, 0, 1, one);  // Only the host of mpirun sees its options.
}

TEST(Launch, RanksDivideTheCpuQuotaOfTheirHost) {
  cpu_set_t cores{};
  for (int core = 0; core < 16; ++core) CPU_SET(core, &cores);
  const std::vector<dist::RankAffinity> affinities{
      {{'a'}, cores, cores}, {{'b'}, cores, cores}, {{'a'}, cores, cores}};
  EXPECT_EQ(dist::get_host_partition(affinities, 2, 7).threads, 3);
  EXPECT_EQ(dist::get_host_partition(affinities, 1, 7).threads, 7);   // The only rank on its host.
  EXPECT_EQ(dist::get_host_partition(affinities, 0, 1).threads, 1);   // Fewer CPUs than ranks.
  EXPECT_EQ(dist::get_host_partition(affinities, 0, 64).threads, 8);  // The cores are the tighter limit.
}

TEST(Launch, RecognizesBindingOptionsOfOpenMpi4And5) {
  using Words = std::vector<std::string>;
  for (const Words& words : std::vector<Words>{{"--bind-to", "core"},
                                               {"--map-by", "slot:PE=2"},
                                               {"--map-by=package"},
                                               {"--cpu-set", "0"},
                                               {"--prtemca", "hwloc_default_binding_policy", "core"},
                                               {"OMPI_MCA_hwloc_base_binding_policy=core"},
                                               {"OMPI_MCA_orte_rankfile=/ranks"},
                                               {"PRTE_MCA_rmaps_default_mapping_policy=numa"}})
    EXPECT_TRUE(dist::requests_binding(words)) << words[0];
  for (const Words& words : std::vector<Words>{{"-n", "2", "./rankfile/train"},
                                               {"--map-by", "ppr:1:node"},
                                               {"--map-by"},
                                               {"PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe"},
                                               {"OMPI_MCA_orte_bound_at_launch=1"}})
    EXPECT_FALSE(dist::requests_binding(words)) << words[0];
}

// launch_test.sh runs these, one at a time.

TEST(Launch, DISABLED_ReportsItsPartition) {
  fmt::print("rank {} of {} is {} of {} on its host\n", dist::world().rank(), dist::world().size(),
             dist::local_rank(), dist::local_size());
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  fmt::print("affinity: {} cores\n", CPU_COUNT(&cores));
}

TEST(Launch, DISABLED_OneRankExits) {
  if (dist::world().rank() == 1) std::exit(0);
  dist::world().barrier("next step").wait();
}

TEST(Launch, DISABLED_OneRankIsKilled) {
  if (dist::world().rank() == 1) std::raise(SIGKILL);
  dist::world().barrier("next step").wait();
}

}  // namespace
}  // namespace cairn::test
