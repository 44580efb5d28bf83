#include "apps/gan/image.h"

#include <stb_image_write.h>
#include <sys/stat.h>

#include <random>

#include "apps/gan/image_directory.h"
#include "cairn/tensor/file.h"
#include "tests/programs/gan/files.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using apps::encode_png;

std::string make_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

/// A PNG that declares `side` x `side` pixels, and contains one, of any PNG color type.
std::string make_raw_png(int depth, int kind, const Bytes& pixel, const std::string& chunks = "",
                         int side = 1) {
  const std::string row = '\0' + to_byte_string(pixel);
  Bytes compressed(64);
  uLongf length = compressed.size();
  compress(compressed.data(), &length, reinterpret_cast<const Bytef*>(row.data()), row.size());
  compressed.resize(length);
  return "\x89PNG\r\n\x1a\n" +
         make_chunk("IHDR",
                    big_endian(side) + big_endian(side) + big_endian(depth << 8 | kind, 2) + big_endian(0, 3)) +
         chunks + make_chunk("IDAT", to_byte_string(compressed)) + make_chunk("IEND", "");
}

/// 48 wide and 32 high. Its quarters have the greys 0, 80, 160 and 240, in reading order.
std::string make_quadrant_jpeg() {
  Bytes pixels;
  for (int i = 0; i < 32 * 48; ++i) pixels.push_back(160 * (i / 48 / 16) + 80 * (i % 48 / 24));
  std::string file;
  stbi_write_jpg_to_func(
      [](void* to, void* data, int size) {
        static_cast<std::string*>(to)->append(static_cast<char*>(data), size);
      },
      &file, 48, 32, 1, pixels.data(), 100);
  return file;
}

class Images : public testing::Test {
 protected:
  Bytes read(const std::string& contents, int64_t side = 1) {
    write_file(dir / "one.png", contents);
    return read_pixels(apps::read_image_directory(dir.path(), side));
  }
  testing::AssertionResult is_idx_rejected(const std::string& contents, std::string_view text) {
    write_file(dir / "set", contents);
    return throws([&] { apps::read_idx(dir / "set", 8); }, text);
  }

  TempDir dir;
};

TEST_F(Images, EveryPngColorTypeIsCompositedOnWhite) {
  const std::string palette = make_chunk("PLTE", to_byte_string({1, 2, 3, 40, 50, 60}));
  EXPECT_EQ(read(make_raw_png(8, 2, {10, 20, 30})), (Bytes{10, 20, 30}));
  EXPECT_EQ(read(make_raw_png(8, 2, {7, 7, 7})), Bytes{7});
  EXPECT_EQ(read(make_raw_png(1, 0, {0x80})), Bytes{255});
  EXPECT_EQ(read(make_raw_png(16, 0, {100, 100})), Bytes{100});
  EXPECT_EQ(read(make_raw_png(16, 2, {10, 10, 20, 20, 30, 30})), (Bytes{10, 20, 30}));
  EXPECT_EQ(read(make_raw_png(8, 4, {0, 55})), Bytes{200});
  EXPECT_EQ(read(make_raw_png(8, 6, {255, 0, 0, 51})), (Bytes{255, 204, 204}));
  EXPECT_EQ(read(make_raw_png(4, 3, {0x10}, palette)), (Bytes{40, 50, 60}));
  EXPECT_EQ(read(make_raw_png(8, 3, {1}, palette + make_chunk("tRNS", to_byte_string({255, 0})))), Bytes{255});
  EXPECT_EQ(read(make_raw_png(8, 0, {9}, make_chunk("tRNS", to_byte_string({0, 9})))), Bytes{255});
}

TEST_F(Images, TheCentralSquareIsResizedWithoutAliasing) {
  const Bytes wide{9, 1, 2, 9, 9, 3, 4, 9}, tall{9, 9, 1, 2, 3, 4, 9, 9};
  EXPECT_EQ(read(encode_png(wide, 2, 4, 1), 2), (Bytes{1, 2, 3, 4}));
  EXPECT_EQ(read(encode_png(tall, 4, 2, 1), 2), (Bytes{1, 2, 3, 4}));
  const Bytes ramp = read(encode_png({0, 200, 0, 200}, 2, 2, 1), 4);
  EXPECT_EQ(Bytes(ramp.begin(), ramp.begin() + 4), (Bytes{0, 50, 150, 200}));
  Bytes checks;
  for (int i = 0; i < 99 * 99; ++i) checks.push_back(i % 2 * 200);
  for (const int grey : read(encode_png(checks, 99, 99, 1), 9)) EXPECT_NEAR(grey, 100, 1);

  std::mt19937 random(1);
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t height = 1 + random() % 40, width = 1 + random() % 40, side = 1 + random() % 20;
    EXPECT_EQ(read(encode_png(Bytes(height * width, 255), height, width, 1), side), Bytes(side * side, 255));
  }
}

TEST_F(Images, ExifOrientationIsApplied) {
  const std::array<Bytes, 8> quarters{{{0, 1, 2, 3},
                                       {1, 0, 3, 2},
                                       {3, 2, 1, 0},
                                       {2, 3, 0, 1},
                                       {0, 2, 1, 3},
                                       {2, 0, 3, 1},
                                       {3, 1, 2, 0},
                                       {1, 3, 0, 2}}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    for (const bool little : {false, true}) {
      const auto field = [&](uint64_t value, int length) {
        const std::string bytes = big_endian(value, length);
        return little ? std::string(bytes.rbegin(), bytes.rend()) : bytes;
      };
      const std::string exif = "Exif\0\0"s + (little ? "II" : "MM") + field(42, 2) + field(8, 4) + field(2, 2) +
                               std::string(12, '\1') + field(0x112, 2) + field(3, 2) + field(1, 4) +
                               field(orientation, 2) + std::string(6, '\0');
      const Bytes actual =
          read(make_quadrant_jpeg().insert(20, "\xFF\xE1" + big_endian(exif.size() + 2, 2) + exif), 8);
      ASSERT_EQ(actual.size(), 64U);
      const std::array corners{0, 7, 56, 63};
      for (int i = 0; i < 4; ++i)
        EXPECT_NEAR(actual[corners[i]], 80 * quarters[orientation - 1][i], 2) << orientation;
      EXPECT_EQ(read(encode_png({0, 1, 2, 3}, 2, 2, 1).insert(33, make_chunk("eXIf", exif.substr(6))), 2),
                quarters[orientation - 1]);
    }
  }
}

/// Big-endian EXIF data with one entry, the orientation, in a directory that follows `padding_bytes` zeros.
std::string make_exif(int format, const std::string& value, size_t padding_bytes = 0) {
  return "MM" + big_endian(42, 2) + big_endian(8 + padding_bytes) + std::string(padding_bytes, '\0') +
         big_endian(1, 2) + big_endian(0x112, 2) + big_endian(format, 2) + big_endian(1) + value;
}

TEST_F(Images, ExifOrientationIsReadAtAnyOffsetAndIgnoredIfInvalid) {
  constexpr int kShort = 3, kLong = 4, kAscii = 2;
  const auto read_with_exif = [&](const std::string& exif) {
    return read(encode_png({0, 1, 2, 3}, 2, 2, 1).insert(33, make_chunk("eXIf", exif)), 2);
  };
  const Bytes upright{0, 1, 2, 3}, rotated{3, 2, 1, 0};
  for (const size_t padding_bytes : {0, 1000, 65'510, 100'000})
    EXPECT_EQ(read_with_exif(make_exif(kShort, big_endian(3 << 16), padding_bytes)), rotated) << padding_bytes;
  EXPECT_EQ(read_with_exif(make_exif(kLong, big_endian(3))), rotated);

  EXPECT_EQ(read_with_exif(make_exif(kShort, big_endian(0))), upright);
  EXPECT_EQ(read_with_exif(make_exif(kShort, big_endian(9 << 16))), upright);
  EXPECT_EQ(read_with_exif(make_exif(kAscii, big_endian(3 << 24))), upright);
  const std::string exif = make_exif(kShort, big_endian(3 << 16));
  for (size_t length = 0; length < exif.size(); ++length)
    EXPECT_EQ(read_with_exif(exif.substr(0, length)), upright) << length;
}

TEST_F(Images, DirectoryIsReadInPathOrderAndOtherFilesAreSkipped) {
  for (const char* directory : {"b/größe 猫", ".thumbnails", "out"}) fs::create_directories(dir / directory);
  write_file(dir / "a.PNG", make_raw_png(8, 0, {1}));
  write_file(dir / "b/größe 猫/\xFF.Jpeg", encode_png(Bytes(6, 2), 2, 3, 1));  // Misnamed, too.
  write_file(dir / "c.png", make_raw_png(8, 2, {3, 4, 5}));
  for (const char* other : {"notes.txt", "b/Thumbs.db", "._a.PNG", ".thumbnails/a.png", "out/samples.png"})
    write_file(dir / other, "no image");
  fs::create_directory_symlink(dir.path(), dir / "b/loop");
  const apps::ImageSet set = apps::read_image_directory(dir.path(), 1, {.excluded_directory = dir / "out/"});
  EXPECT_EQ(read_pixels(set), (Bytes{1, 1, 1, 2, 2, 2, 3, 4, 5}));
  EXPECT_EQ(set.skipped_file_count, 2);
}

TEST_F(Images, FileOrderIsIndependentOfTheNameBuffer) {
  fs::create_directory(dir / "b");
  const std::vector<fs::path> expected{dir / "B", dir / "a", dir / "b/1", dir / "b/2", dir / "b.1", dir / "é"};
  for (const fs::path& path : expected) write_file(path, "");
  for (const size_t max_buffered_names : {1, 2, 5, 100}) {
    std::vector<fs::path> paths;
    apps::for_each_file(
        dir.path(), {}, [&](const fs::path& path) { paths.push_back(path); }, max_buffered_names);
    EXPECT_EQ(paths, expected) << max_buffered_names;
  }
}

TEST_F(Images, EachUnreadableImageIsNamed) {
  const auto read_all = [&] { apps::read_image_directory(dir.path(), 4); };
  EXPECT_TRUE(throws(read_all, "has no PNG or JPEG files"));
  const std::string jpeg = make_quadrant_jpeg(), png = make_raw_png(8, 0, {1});
  write_file(dir / "good.png", png);
  write_file(dir / "cut.jpg", jpeg.substr(0, jpeg.size() - 10));
  EXPECT_TRUE(throws(read_all, "cut.jpg: not a readable PNG or JPEG"));
  write_file(dir / "cut.png", png.substr(0, png.size() - 20));
  write_file(dir / "empty.png", "");
  write_file(dir / "vast.png", make_raw_png(8, 0, {1}, "", 20000));
  write_file(dir / "long.png", "");
  fs::resize_file(dir / "long.png", apps::kMaxImageFileBytes + 1);
  fs::create_symlink("nowhere", dir / "link.jpg");
  ASSERT_EQ(mkfifo((dir / "pipe.png").c_str(), 0600), 0);
  for (const char* text : {"7 images cannot be read", "cut.png", "empty.png",
                           "vast.png: an image of 20000 x 20000", "long.png", "link.jpg", "pipe.png"}) {
    EXPECT_TRUE(throws(read_all, text));
  }
}

TEST_F(Images, JpegMayBePaddedButNotTruncated) {
  const std::string jpeg = make_quadrant_jpeg();
  EXPECT_EQ(read(std::string(jpeg).insert(20, "\0\xFF\xFF"s) + "trailing bytes"), read(jpeg));
  const std::string with_thumbnail = std::string(jpeg).insert(20, "\xFF\xE2\0\4\xFF\xD9"s);
  for (size_t length = 1; length < with_thumbnail.size(); ++length)
    EXPECT_TRUE(throws([&] { read(with_thumbnail.substr(0, length)); }, "not a readable")) << length;
}

TEST_F(Images, CorruptPngIsRejected) {
  std::string palette = make_chunk("PLTE", to_byte_string({1, 2, 3})), note = make_chunk("tEXt", "a\0b"s);
  note[8] = 'c';
  EXPECT_EQ(read(make_raw_png(8, 3, {0}, palette + note) + "trailing bytes"), (Bytes{1, 2, 3}));
  palette[8] = 9;
  EXPECT_TRUE(throws([&] { read(make_raw_png(8, 3, {0}, palette)); }, "one.png: it is damaged"));
  std::string png = make_raw_png(8, 0, {1});
  png[png.size() - 17] ^= 1;
  EXPECT_TRUE(throws([&] { read(png); }, "the checksum of its IDAT chunk is wrong"));
}

TEST_F(Images, AnIdxFileIsReadGzippedOrNot) {
  const Bytes pixels{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  for (const std::vector<uint64_t>& shape : {std::vector<uint64_t>{3, 2, 2}, {1, 2, 2, 3}}) {
    write_file(dir / "uncompressed", idx_file(shape, to_byte_string(pixels)));
    write_gzipped(dir / "compressed", idx_file(shape, to_byte_string(pixels)));
    for (const char* name : {"uncompressed", "compressed"}) {
      const apps::ImageSet set = apps::read_idx(dir / name, 2);
      EXPECT_EQ(read_pixels(set), pixels);
      EXPECT_EQ(set.count(), shape[0]);
    }
  }
  std::string compressed = read_file(dir / "compressed", 1000);
  EXPECT_TRUE(is_idx_rejected(compressed.substr(0, compressed.size() - 3), "damaged or truncated"));
  compressed[compressed.size() - 6] ^= 1;
  EXPECT_TRUE(is_idx_rejected(compressed, "damaged or truncated: incorrect data check"));
}

TEST_F(Images, InvalidIdxFileIsRejectedWithItsReason) {
  EXPECT_TRUE(is_idx_rejected("", "set: this is neither an IDX file nor a directory"));
  EXPECT_TRUE(is_idx_rejected(make_raw_png(8, 0, {1}), "name their directory"));
  EXPECT_TRUE(is_idx_rejected(idx_file({2}, "ab"), "labels"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, 1, 1}, "abcd", 0x0D), "type 0x0d"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, 1, 1}, "").substr(0, 9), "in its header"));
  EXPECT_TRUE(is_idx_rejected(idx_file({0, 1, 1}, ""), "no images"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, 1, 0}, ""), "0 x 1 pixels"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, 1, 1, 5}, "abcde"), "not 5"));
  EXPECT_TRUE(is_idx_rejected(idx_file({3, 1, 2}, "abcde"), "after 2 of its 3 images"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, 1, 2}, "abc"), "has data after"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1, ~0U, ~0U}, ""), "past the limit"));
  EXPECT_TRUE(is_idx_rejected(idx_file({~0U, 1, 1}, ""), "which is the limit"));
  EXPECT_TRUE(is_idx_rejected(idx_file({1 << 20, 1000, 1000}, ""), "the limit is 16"));
}

}  // namespace
}  // namespace cairn::test
