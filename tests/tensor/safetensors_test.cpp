#include "cairn/tensor/safetensors.h"

#include <fstream>
#include <random>

#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/file.h"
#include "tests/support/full_disk.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& path) { return read_file(path, 1 << 20); }

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\2');
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape, offsets);
}

void expect_every_dtype(const fs::path& path) {
  const SafetensorsReader reader(path);
  EXPECT_EQ(reader.metadata(), (Metadata{{"note", "größe"}}));
  EXPECT_EQ(reader.entries().size(), 10U);
  for (const char* name : {"bool", "u8", "i32", "i64", "f16", "bf16", "f32", "f64"}) {
    EXPECT_TRUE(same_bits(Tensor(reader.read(name)), arange(6).reshape({2, 3}).to(parse_dtype(name)))) << name;
    EXPECT_EQ(reader.entry(name).offset % size_of(parse_dtype(name)), 0) << name;
  }
  EXPECT_TRUE(same_bits(Tensor(reader.read("scalar")), full({}, -1.5)));
  EXPECT_TRUE(same_bits(Tensor(reader.read("empty")), zeros({3, 0})));
}

TEST(Safetensors, ReadsWhatPythonWrote) { expect_every_dtype(fixture("dtypes.safetensors")); }

// The fixture and its expected values come from PyTorch, through make_stored_dtype_fixture.py.
TEST(Safetensors, ReadsDtypesThatCairnLacksWithoutLoss) {
  const NamedArrays arrays = read_safetensors(fixture("stored_dtypes.safetensors"));
  EXPECT_EQ(arrays.size(), 24U);
  for (const auto& [name, array] : arrays) {
    if (name.ends_with(".expected")) continue;
    const Tensor expected(arrays.at(name + ".expected"));
    EXPECT_EQ(array.dtype(), expected.dtype()) << name;
    EXPECT_TRUE(near(Tensor(array), expected, 0, 0)) << name;
  }
  const SafetensorsReader reader(fixture("stored_dtypes.safetensors"));
  EXPECT_EQ(reader.entry("int16").stored_dtype, "I16");
  std::array<int32_t, 2> elements{};
  reader.read_elements("int16", 4, 2, reinterpret_cast<std::byte*>(elements.data()));
  EXPECT_EQ(elements, (std::array{100, 32767}));
}

TEST(Safetensors, PackedFloatsAndLargeU64ValuesKeepTheirBits) {
  const TempDir dir;
  const std::string header =
      '{' + entry("packed", "F6_E2M3", "[4]", "[0,3]") + ',' + entry("seed", "U64", "[]", "[3,11]") + '}';
  write_file(dir / "a", with_header(header, 3) + std::string(8, '\xFF'));
  const NamedArrays arrays = read_safetensors(dir / "a");
  EXPECT_TRUE(same_bits(Tensor(arrays.at("packed")), tensor<uint8_t>({2, 2, 2})));
  EXPECT_EQ(static_cast<uint64_t>(Tensor(arrays.at("seed")).to_vector<int64_t>().at(0)), UINT64_MAX);
}

TEST(Safetensors, RoundTripsEveryDType) {
  const TempDir dir;
  write_safetensors(dir / "é.safetensors", read_safetensors(fixture("dtypes.safetensors")),
                    {{"note", "größe"}});
  expect_every_dtype(dir / "é.safetensors");
}

TEST(Safetensors, WritesTheBytesOfTheSpecification) {
  const TempDir dir;
  write_safetensors(dir / "a", {{"x", tensor<uint8_t>({2, 2}).array()}});
  EXPECT_EQ(contents(dir / "a"), with_header(R"({"x":{"data_offsets":[0,2],"dtype":"U8","shape":[2]}}   )", 2));
  write_safetensors(dir / "a", {});
  EXPECT_TRUE(read_safetensors(dir / "a").empty());
}

TEST(Safetensors, WritesViewsByValue) {
  const TempDir dir;
  const Tensor base = arange(24.0).reshape({4, 6});
  for (const Tensor& view :
       {base.transpose(), base.slice(0, 1, 3), base.slice(1, 1, 6, 2), base[2].expand({3, 6})}) {
    write_safetensors(dir / "a", {{"x", view.array()}});
    EXPECT_TRUE(same_bits(Tensor(read_safetensors(dir / "a").at("x")), view));
  }
}

TEST(Safetensors, ReaderTakesOneTensorAtATimeFromTheFileItOpened) {
  const TempDir dir;
  write_safetensors(dir / "a", {{"x", ones({1000}).array()}, {"y", zeros({5000}).array()}});
  const int64_t before = memory_stats().total.live;
  const SafetensorsReader reader(dir / "a");
  write_safetensors(dir / "a", {});
  const Tensor x(reader.read("x"));
  EXPECT_EQ(memory_stats().total.live - before, 4000);
  EXPECT_TRUE(same_bits(x, ones({1000})));
  EXPECT_TRUE(throws([&] { reader.read("z"); }, "a: there is no tensor 'z'"));
}

TEST(Safetensors, AnyNonzeroByteIsTrue) {
  const TempDir dir;
  write_file(dir / "a", with_header('{' + entry("x", "BOOL", "[2]", "[0,2]") + '}', 2));
  EXPECT_TRUE(same_bits(Tensor(read_safetensors(dir / "a").at("x")), full({2}, true)));
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  const auto one = [](const char* dtype, const char* shape, const char* offsets, size_t bytes) {
    return with_header('{' + entry("w", dtype, shape, offsets) + '}', bytes);
  };
  const auto two = [](const char* name, const char* offsets, size_t bytes) {
    return with_header('{' + entry("v", "U8", "[4]", "[0,4]") + ',' + entry(name, "U8", "[4]", offsets) + '}',
                       bytes);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "only 0 bytes"},
      {"version https://git-lfs.github.com/spec/v1", "not a safetensors file"},
      {with_header("{}      ", 0).substr(0, 12), "truncated"},
      {with_header("{\"w\":", 0), "invalid JSON"},
      {with_header(std::string("{}\0x", 4), 0), "invalid JSON"},
      {with_header("[]", 0), "must be a JSON object"},
      {with_header(std::string(100000, '['), 0), "nested more than 100 deep"},
      {with_header(R"({"w":3})", 0), "tensor 'w': 'dtype' is missing"},
      {with_header(R"({"__metadata__":{"k":1}})", 0), "'__metadata__.k' must be a string"},
      {one("I7", "[1]", "[0,1]", 1), "tensor 'w': dtype 'I7' is not a safetensors dtype"},
      {one("F4", "[3]", "[0,2]", 2), "does not end on a byte boundary"},
      {one("F32", "[-1]", "[0,4]", 4), "negative size"},
      {one("F32", "[1.5]", "[0,4]", 4), "'shape' must be a 64-bit integer, not 1.5"},
      {one("F32", "[4294967296,4294967296]", "[0,0]", 0), "more than 2^56 elements"},
      {one("U8", "[1,1,1,1,1,1,1,1,1,1,1]", "[0,1]", 1), "at most 10 dimensions"},
      {one("F32", "[2]", "[0,4]", 4), "takes 8 bytes, but its offsets are 0 and 4"},
      {one("F32", "[1]", "[-4,0]", 4), "its offsets are -4 and 0"},
      {one("F32", "[1]", "[0]", 4), "must contain 2 numbers"},
      {one("F32", "[1000000000000]", "[0,4000000000000]", 4), "truncated"},
      {one("F32", "[1]", "[0,4]", 7), "the last 3 bytes"},
      {two("w", "[2,6]", 6), "tensor 'w' overlaps"},
      {two("w", "[6,10]", 10), "2 bytes before tensor 'w'"},
      {two("v", "[0,4]", 4), "'v' appears twice"},
  };
  const TempDir dir;
  for (const auto& [bytes, message] : cases) {
    std::ofstream(dir / "bad") << bytes;
    EXPECT_TRUE(throws([&] { read_safetensors(dir / "bad"); }, message));
    EXPECT_TRUE(throws([&] { read_safetensors(dir / "bad"); }, (dir / "bad").string() + ": "));
  }
  EXPECT_TRUE(throws([&] { read_safetensors(dir / "none"); }, "none: cannot read: No such file"));
  EXPECT_TRUE(throws([&] { read_safetensors(dir.path()); }, "not a regular file"));
}

TEST(Safetensors, DamageGivesAnErrorOrTensorsThatFitTheFile) {
  const std::string good = contents(fixture("dtypes.safetensors"));
  const TempDir dir;
  std::mt19937 random(1);
  int rejected = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = good;
    bytes[random() % bytes.size()] = static_cast<char>(trial % 2 == 0 ? random() : '0' + random() % 10);
    std::ofstream(dir / "a") << bytes;
    try {
      int64_t total = 0;
      for (const auto& item : read_safetensors(dir / "a")) total += item.second.nbytes();
      EXPECT_EQ(total, 6 * 30 + 4);
    } catch (const Error&) {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, 200);
}

TEST(Safetensors, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const TempDir dir;
  const Array small = ones({4}).array();
  write_safetensors(dir / "a", {{"x", small}});
  const std::string before = contents(dir / "a");
  EXPECT_TRUE(throws([&] { write_safetensors(dir / "a", {{"x", Array()}}); }, "tensor 'x' is undefined"));
  EXPECT_TRUE(throws([&] { write_safetensors(dir / "a", {{"\xFF", small}}); }, "not UTF-8"));
  EXPECT_TRUE(throws([&] { write_safetensors(dir / "a", {{"__metadata__", small}}); }, "cannot be called"));
  EXPECT_TRUE(throws([&] { write_safetensors(dir.path(), {}); }, "not a regular file"));
  EXPECT_TRUE(throws([&] { write_safetensors(dir / "none/a", {}); }, "No such file"));
  EXPECT_TRUE(throws(
      [&] {
        const FullDisk full_disk(1000);
        write_safetensors(dir / "a", {{"x", ones({1000}).array()}});
      },
      "a: cannot write"));
  EXPECT_EQ(contents(dir / "a"), before);
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 1);
}

TEST(File, ReplacingKeepsThePermissions) {
  const TempDir dir;
  write_file(dir / "a", "old");
  fs::permissions(dir / "a", fs::perms::owner_all);
  write_file(dir / "a", "new");
  EXPECT_EQ(contents(dir / "a"), "new");
  EXPECT_EQ(fs::status(dir / "a").permissions(), fs::perms::owner_all);
}

TEST(File, ReadsBytesAsTheyAreUpToALimit) {
  const TempDir dir;
  const std::string bytes = std::string("\xEF\xBB\xBF\r\n\0", 6) + std::string(100000, 'x');
  write_file(dir / "a", bytes);
  EXPECT_EQ(read_file(dir / "a", 100006), bytes);
  EXPECT_TRUE(throws([&] { read_file(dir / "a", 100005); }, "larger than the limit"));
  EXPECT_TRUE(throws([&] { read_file(dir.path(), 1 << 20); }, "Is a directory"));
}

TEST(SafetensorsWriter, TilesInAnyOrderGiveTheFileOfEntireArrays) {
  const TempDir directory;
  const std::vector<float> values{1, 2, 3, 4, 5, 6, 7, 8};
  const Array matrix = Array::from_host(values.data(), {4, 2}, DType::f32);
  write_safetensors(directory / "expected", {{"a", matrix.to(DType::bf16)}, {"b", matrix}});

  SafetensorsWriter writer(directory / "tiled", {{"a", {DType::bf16, {4, 2}}}, {"b", {DType::f32, {4, 2}}}});
  writer.write_elements("b", 0, matrix);
  writer.write_elements("a", 6, matrix.sliced(0, 3, 1));
  EXPECT_TRUE(throws([&] { writer.write_elements("a", 1, matrix); }, "has no 8 elements from 1 on"));
  EXPECT_TRUE(throws([&] { writer.write_elements("c", 0, matrix); }, "there is no tensor 'c'"));
  EXPECT_TRUE(throws([&] { writer.commit(); }, "6 elements of tensor 'a' were not written"));
  EXPECT_FALSE(path_exists(directory / "tiled"));
  writer.write_elements("a", 0, matrix.sliced(0, 0, 3));
  writer.commit();
  EXPECT_TRUE(throws([&] { writer.write_elements("b", 0, matrix); }, "already committed"));
  EXPECT_EQ(read_file(directory / "tiled", 1000), read_file(directory / "expected", 1000));
}

}  // namespace
}  // namespace cairn::test
