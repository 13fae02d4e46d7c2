// A sparse matrix, in any form and on any device. Its indices are checked when it is built, and it never
// changes.
#pragma once

#include <memory>

#include "core/dtype.h"

namespace pk {

class HostCsr;

class Sparse : public std::enable_shared_from_this<Sparse> {
 public:
  virtual ~Sparse() = default;

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t entries() const { return entries_; }
  DType dtype() const { return dtype_; }

  // Exactly the rows that it was built from.
  virtual std::shared_ptr<const HostCsr> to_csr() const = 0;
  // A form for products whose values are given in the order of those rows. It may be a new one that has none.
  virtual std::shared_ptr<const Sparse> pattern() const { return shared_from_this(); }
  // The memory that it takes on its device.
  virtual int64_t bytes() const = 0;
  // How it is stored, for people to read.
  virtual std::string form() const = 0;

 protected:
  Sparse(int64_t rows, int64_t columns, int64_t entries, DType dtype)
      : rows_(rows), columns_(columns), entries_(entries), dtype_(dtype) {}

 private:
  int64_t rows_, columns_, entries_;
  DType dtype_;
};

}  // namespace pk
