// Checksums, lock files and the temporary files of atomic writes.
#include "cairn/tensor/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/io/file_lock.h"
#include "cairn/tensor/io/hash.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

// The expected values were computed with libxxhash from Python.
TEST(Hash, MatchesTheReferenceImplementation) {
  EXPECT_EQ(format_hash(hash_bytes({})), "2d06800538d394c2");
  EXPECT_EQ(format_hash(hash_bytes("Cairn")), "221aee1cb4ceabe0");
  std::string bytes(3 * kHashBlockBytes + 5, '\0');
  for (size_t index = 0; index < bytes.size(); ++index) bytes[index] = static_cast<char>(index % 251);
  const TempDir dir;
  write_file(dir / "file", bytes);
  EXPECT_EQ(format_hash(hash_file(dir / "file")), "826ea599aacf9f6b");
  EXPECT_TRUE(throws([&] { hash_file(dir.path()); }, "not a regular file"));
}

TEST(Hash, OfAnArrayDependsOnDtypeShapeAndElementsButNotStrides) {
  const auto hash_tensor = [](const Tensor& value) { return hash_array(value.array()); };
  const Tensor matrix = arange(6.0).reshape({2, 3});
  EXPECT_EQ(hash_tensor(matrix.transpose()), hash_tensor(tensor<float>({0, 3, 1, 4, 2, 5}).reshape({3, 2})));
  EXPECT_NE(hash_tensor(matrix), hash_tensor(matrix.reshape({3, 2})));
  EXPECT_NE(hash_tensor(zeros({2})), hash_tensor(zeros({2}).to(DType::i32)));
  std::vector<float> values(kHashBlockBytes / 2 + 1);
  const uint64_t original_hash = hash_tensor(tensor(values));
  values.back() = 1;
  EXPECT_NE(hash_tensor(tensor(values)), original_hash);
}

TEST(FileLock, HasOneOwnerAndRemovesItsFile) {
  const TempDir dir;
  {
    const FileLock owner(dir / "lock", FileLock::Mode::try_once);
    EXPECT_TRUE(owner.is_acquired());
    EXPECT_FALSE(owner.was_abandoned());
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_FALSE(FileLock(dir / "lock", FileLock::Mode::try_once).is_acquired());
  }
  EXPECT_EQ(list_directory(dir.path()), Names());
}

// An NFS client may resolve a reused name to the file that an earlier write has committed.
TEST(AtomicFile, NeverReusesATemporaryName) {
  const TempDir dir;
  std::set<fs::path> temporary_paths;
  for (int write = 0; write < 3; ++write) {
    AtomicFile file(dir / "file");
    EXPECT_TRUE(temporary_paths.insert(file.partial()).second);
    file.commit();
  }
}

// On SMB, a lock on the file would make the writes of other ranks fail.
TEST(AtomicFile, DoesNotLockTheFileThatOtherRanksWrite) {
  const TempDir dir;
  const AtomicFile file(dir / "file");
  EXPECT_EQ(lock_descriptor(File(file.partial(), O_WRONLY).descriptor(), LOCK_EX | LOCK_NB), 0);
}

TEST(AtomicFile, RemovesTheTemporaryFilesOfAKilledWriterOnly) {
  const TempDir dir;
  AtomicFile live_file(dir / "file");
  const Names live_names = list_directory(dir.path());
  const pid_t child = fork();
  if (child == 0) {
    const AtomicFile killed_file(dir / "file");
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  EXPECT_GT(list_directory(dir.path()).size(), live_names.size());
  write_file(dir / "file", "second");
  live_file.write("first");
  live_file.commit();
  EXPECT_EQ(read_file(dir / "file", 100), "first");
  EXPECT_EQ(list_directory(dir.path()), Names{"file"});
}

}  // namespace
}  // namespace cairn::test
